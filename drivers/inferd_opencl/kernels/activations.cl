// The functions that can be fused into a layer. The order is that of ACTIVATIONS in lowering/fusion.py.

enum { IDENTITY, TANH, SIGMOID, SWISH, GELU, GELU_TANH, HARD_SWISH, ELU, LEAKY_RELU, ACTIVATION_COUNT };

INLINE float4 activate(int function, float4 x, float alpha) {
    switch (function) {
    case TANH: return tanh(nan_clamp(x, -10.0f, 10.0f));  // Some devices give NaN for large arguments.
    case SIGMOID: return 1.0f / (1.0f + exp(-x));
    case SWISH: return x / (1.0f + exp(-x));
    case GELU: return 0.5f * x * (1.0f + erf(x * M_SQRT1_2_F));
    case GELU_TANH: return x / (1.0f + exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
    case HARD_SWISH: return x * nan_clamp(x + 3.0f, 0.0f, 6.0f) / 6.0f;
    case ELU: return select(x, alpha * expm1(x), x < 0.0f);
    case LEAKY_RELU: return select(x, alpha * x, x < 0.0f);
    default: return x;
    }
}
