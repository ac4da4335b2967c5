// Vectors as wide as the CPU's registers. The library is built once for each type of activation.
#pragma once

using i64 = long long;
using u32 = unsigned;
struct bf16 { unsigned short bits; };

#if BF16
using real = bf16;
#else
using real = float;
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
                     f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX__)
constexpr int LANES = 8;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int LANES = 4;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

using vec = float __attribute__((vector_size(4 * LANES)));
using uvec = u32 __attribute__((vector_size(4 * LANES)));
using halves = unsigned short __attribute__((vector_size(2 * LANES)));

#if defined(__clang__)
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, uvec{EACH_LANE(f)})
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define KERNEL extern "C" __attribute__((noinline)) void

constexpr float INF = __builtin_inff();

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Aligned working memory, freed at the end of the scope.
template <class T> struct Scratch {
    vec* memory;
    explicit Scratch(i64 count) : memory(new vec[ceil_div(count * sizeof(T), sizeof(vec))]) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { delete[] memory; }
    operator T*() const { return (T*)memory; }
};

template <class T> INLINE void clear(T* to, i64 count) {
    __builtin_memset(to, 0, count * sizeof(T));
}
template <class V> INLINE V read(const void* from) {
    V value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}
template <class V> INLINE void write(void* to, V value) {
    __builtin_memcpy(to, &value, sizeof value);
}

// Instructions are named directly because parsing immintrin.h would double the build time.
#if defined(__AVX512BF16__)
INLINE uvec widen(halves x) {
    uvec wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
}
INLINE halves narrow(vec x) {
    halves rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
}
#else
INLINE uvec widen(halves x) { return __builtin_convertvector(x, uvec); }
INLINE halves narrow(vec x) {
    uvec bits = (uvec)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? nearest_even : uvec{} + 0x7fc0, halves);
}
#endif

INLINE vec load(const float* from) { return read<vec>(from); }
INLINE vec load(const bf16* from) { return (vec)(widen(read<halves>(from)) << 16); }
INLINE void store(float* to, vec x) { write(to, x); }
INLINE void store(bf16* to, vec x) { write(to, narrow(x)); }

INLINE vec splat(float x) { return x - vec{}; }
INLINE vec larger(vec a, vec b) { return a > b ? a : b; }
INLINE uvec lane_numbers() { return uvec{EACH_LANE()}; }

#define FIRST_HALVES(i) (i / 2 + i % 2 * LANES)
#define SECOND_HALVES(i) (FIRST_HALVES(i) + LANES / 2)
#define PARTNER(i) (i ^ STEP)

template <int STEP = LANES / 2> INLINE float sum(vec x) {
    if constexpr (STEP == 0) return x[0];
    else return sum<STEP / 2>(x + SHUFFLE(x, x, PARTNER));
}

template <int STEP = LANES / 2> INLINE float largest(vec x) {
    if constexpr (STEP == 0) return x[0];
    else return largest<STEP / 2>(larger(x, SHUFFLE(x, x, PARTNER)));
}

template <class A, class B> INLINE float dot(const A* a, const B* b, i64 count) {
    vec total = {};
    for (i64 i = 0; i < count; i += LANES) total += load(a + i) * load(b + i);
    return sum(total);
}

template <class To> INLINE void copy(To* to, const float* from, i64 count, float scale = 1) {
    for (i64 i = 0; i < count; i += LANES) store(to + i, load(from + i) * scale);
}

INLINE void transpose(vec (&rows)[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], FIRST_HALVES);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], SECOND_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// e^x for x <= 0, as 2^n e^r. Tiny results become zero, since subnormal numbers are slow.
INLINE vec exp_negative(vec x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the lowest bits.
    vec rounded = x * 1.44269504f + ROUNDER, r = x - (rounded - ROUNDER) * 0.693147181f;
    vec series = BF16 ? splat(1.f / 24) : (r * (1.f / 720) + 1.f / 120) * r + 1.f / 24;
    series = (((series * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return x < -60 ? vec{} : series * (vec)((uvec)rounded << 23);
}

// Return the factor that RMSNorm multiplies a row by, before the norm weight.
template <class T> INLINE float inverse_rms(const T* x, i64 width, float eps) {
    return 1 / __builtin_sqrtf(dot(x, x, width) * (1.f / width) + eps);
}
