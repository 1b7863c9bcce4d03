// The part of XNNPACK's C API that Python calls. Only CFFI reads this file, so it has no preprocessor lines.

typedef uint32_t u32;
typedef struct { u32 seed; void* kernel; void* bias; u32 fingerprint; } weights_key;
typedef struct {
    void* context;
    size_t (*look_up)(void*, weights_key*);
    void* (*reserve_space)(void*, size_t);
    size_t (*look_up_or_insert)(void*, weights_key*, void*, size_t);
    bool (*is_finalized)(void*);
    void* (*offset_to_addr)(void*, size_t);
    int (*delete_cache)(void*);
    int (*alias_data)(void*, void*, void*);
} weights_provider;

void* pthreadpool_create(size_t threads);
size_t pthreadpool_set_threads_count(void*, size_t threads);

int xnn_initialize(void* allocator);
char* xnn_experimental_get_build_identifier_data(void);
size_t xnn_experimental_get_build_identifier_size(void);

int xnn_create_subgraph(u32 externals, u32 flags, void** out);
int xnn_delete_subgraph(void*);
int xnn_create_workspace(void** out);
int xnn_release_workspace(void*);
int xnn_create_runtime_v4(void* subgraph, weights_provider*, void* workspace, void* pool, u32 flags, void** out);
int xnn_delete_runtime(void*);

int xnn_define_tensor_value(void*, int type, size_t rank, size_t* dims, void* data, u32 external, u32 flags, u32* out);
int xnn_define_quantized_tensor_value(
    void*, int type, int32_t zero, float scale, size_t rank, size_t* dims, void* data, u32 external, u32 flags,
    u32* out);
int xnn_define_channelwise_quantized_tensor_value_v2(
    void*, int type, int32_t zero, void* scales, size_t rank, size_t axis, size_t* dims, void* data, u32 external,
    u32 flags, u32* out);
int xnn_define_blockwise_quantized_tensor_value(
    void*, int type, int32_t zero, void* scales, size_t rank, size_t axis, size_t block, size_t* dims, void* data,
    u32 external, u32 flags, u32* out);
int xnn_define_dynamically_quantized_tensor_value(
    void*, int type, size_t rank, size_t row_rank, size_t* dims, u32 external, u32 flags, u32* out);

int xnn_define_unary(void*, int function, float* parameters, u32 x, u32 out, u32 flags);
int xnn_define_binary(void*, int function, double* bounds, u32 left, u32 right, u32 out, u32 flags);
int xnn_define_convolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    u32 dilation_h, u32 dilation_w, u32 groups, size_t group_in, size_t group_out, float low, float high,
    u32 x, u32 weights, u32 bias, u32 out, u32 flags);
int xnn_define_deconvolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 extra_h, u32 extra_w, u32 kernel_h, u32 kernel_w,
    u32 stride_h, u32 stride_w, u32 dilation_h, u32 dilation_w, u32 groups, size_t group_in, size_t group_out,
    float low, float high, u32 x, u32 weights, u32 bias, u32 out, u32 flags);
int xnn_define_fully_connected(void*, float low, float high, u32 x, u32 weights, u32 bias, u32 out, u32 flags);
int xnn_define_batch_matrix_multiply(void*, u32 left, u32 right, u32 out, u32 flags);
int xnn_define_max_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    u32 dilation_h, u32 dilation_w, float low, float high, u32 x, u32 out, u32 flags);
int xnn_define_average_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    float low, float high, u32 x, u32 out, u32 flags);
int xnn_define_static_resize_bilinear_2d(void*, size_t height, size_t width, u32 x, u32 out, u32 flags);
int xnn_define_softmax(void*, u32 x, u32 out, u32 flags);
int xnn_define_static_reduce(void*, int function, size_t count, size_t* axes, u32 x, u32 out, u32 flags);
int xnn_define_copy(void*, u32 x, u32 out, u32 flags);
int xnn_define_static_expand_dims(void*, size_t count, size_t* axes, u32 x, u32 out, u32 flags);
int xnn_define_static_transpose(void*, size_t rank, size_t* permutation, u32 x, u32 out, u32 flags);
int xnn_define_static_constant_pad_v2(
    void*, size_t rank, size_t* before, size_t* after, float value, u32 x, u32 out, u32 flags);
