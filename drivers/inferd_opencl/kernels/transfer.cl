// Converts between the host's tensors, which have their own types and no padding, and ours. `quantization` is a scale
// and a zero point.

#include "common.cl"

// The order is that of HOST_TYPES in lowering/encodings.py.
enum { FLOAT32, FLOAT16, INT8, UINT8, BOOL };

INLINE float read_element(global const uchar *host, int index, int type) {
    switch (type) {
    case FLOAT32: return ((global const float *)host)[index];
    case FLOAT16: return vload_half(index, (global const half *)host);
    case INT8: return (char)host[index];
    case UINT8: return host[index];
    default: return host[index] != 0;
    }
}

kernel void take_input(LAUNCH, global const uchar *restrict host, int offset, int type, float2 quantization,
                       TARGET result, int width) {
    POSITION_OR_RETURN(slice, row);
    const int4 at = row * width + four_from(slice * 4, width);
    host += offset;
    const float4 value = (float4)(read_element(host, at.x, type), read_element(host, at.y, type),
                                  read_element(host, at.z, type), read_element(host, at.w, type));
    store((value - quantization.y) * quantization.x, result, row, slice, width, flags);
}

kernel void give_output(LAUNCH, global uchar *host, int offset, int type, float2 quantization, SOURCE_ROWS(input),
                        int width) {
    POSITION_OR_RETURN(slice, row);
    float4 value = LOAD_ROWS(input, row, slice);
    if (type >= INT8) value = round_to_scale(value, quantization.x) + quantization.y;
    host += offset;
    for (int channel = slice * 4; channel < min(slice * 4 + 4, width); channel++, value = value.yzwx) {
        const int at = row * width + channel;
        if (type == FLOAT32) ((global float *)host)[at] = value.x;
        else if (type == FLOAT16) vstore_half(value.x, at, (global half *)host);
        else if (type == INT8) host[at] = (uchar)convert_char_sat(value.x);
        else host[at] = convert_uchar_sat(value.x);
    }
}
