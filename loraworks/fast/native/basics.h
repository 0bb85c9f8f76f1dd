// What the kernels share. They work in fp32 on tensors of `Stored`, and allocate nothing.
// No result depends on which thread takes which task, so a run can be repeated bit for bit.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE _Pragma("omp simd")

using Size = long long;

template <class To, class From> INLINE To same_bits(From value) {
    To result;
    __builtin_memcpy(&result, &value, sizeof result);
    return result;
}

#ifdef BF16
using Stored = unsigned short;
INLINE float widened(Stored value) { return same_bits<float>(unsigned(value) << 16); }
INLINE Stored stored(float value) {  // to the nearest, and ties to even
    unsigned bits = same_bits<unsigned>(value);
    return (value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
using Stored = float;
INLINE float widened(Stored value) { return value; }
INLINE Stored stored(float value) { return value; }
#endif

template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return b > a ? b : a; }

// Within 3e-7, and NaN stays NaN. Below 2^-64 it gives 0, since denormal products are very slow.
INLINE float exponential(float x) {
    constexpr float rounding = 0x1.8p23f + 127;  // adding it leaves a float's exponent in the low bits
    float bounded = least(x, 88.f), shifted = bounded * 1.44269504f + rounding, twos = shifted - rounding;
    float r = bounded - twos * 0.693145752f - twos * 1.42860677e-6f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -44 ? 0 : series * same_bits<float>(same_bits<unsigned>(shifted) << 23);
}

// Left for the loader to find in torch's own OpenMP library. A second pool of threads would fight the first.
extern "C" void GOMP_parallel(void (*work)(void*), void* given, unsigned threads, unsigned flags);

template <class Work> void in_parallel(Size threads, Size tasks, Size at_once, Work work) {
    Size next = 0;
    auto take_tasks = [&] {
        for (Size first; (first = __atomic_fetch_add(&next, at_once, __ATOMIC_RELAXED)) < tasks;)
            for (Size task = first; task < least(first + at_once, tasks); task++) work(task);
    };
    GOMP_parallel([](void* given) { (*static_cast<decltype(take_tasks)*>(given))(); }, &take_tasks, threads, 0);
}
