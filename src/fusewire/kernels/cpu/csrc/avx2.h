// The instructions that vectors.h builds on, in AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace fusewire {

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec sqrt(Vec a) { return _mm256_sqrt_ps(a); }
inline Vec at_least(Vec a, Vec low) { return _mm256_max_ps(low, a); }
inline Vec at_most(Vec a, Vec high) { return _mm256_min_ps(high, a); }
inline bool any(Ints mask) { return _mm256_movemask_ps(Vec(mask)) != 0; }

inline Vec load_halves(const void* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u*)from)); }
inline void store_halves(void* to, Vec a) {
  _mm_storeu_si128((__m128i_u*)to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

inline Words load_shorts(const void* from) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u*)from)));
}
inline void store_shorts(void* to, Words a) {
  __m128i low = _mm256_castsi256_si128(__m256i(a)), high = _mm256_extracti128_si256(__m256i(a), 1);
  _mm_storeu_si128((__m128i_u*)to, _mm_packus_epi32(low, high));
}

inline Ints load_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u*)from))); }
inline void store_bytes(void* to, Ints a) {
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(a)), _mm256_extracti128_si256(__m256i(a), 1));
  _mm_storel_epi64((__m128i_u*)to, _mm_packs_epi16(shorts, shorts));
}

inline Vec load_quads(const float* from, Index stride) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from)), _mm_loadu_ps(from + stride), 1);
}
template <int kQuad>
inline Quad quad_of(Vec a) {
  return kQuad == 0 ? _mm256_castps256_ps128(a) : _mm256_extractf128_ps(a, 1);
}

inline Vec zip_low(Vec a, Vec b) { return _mm256_unpacklo_ps(a, b); }
inline Vec zip_high(Vec a, Vec b) { return _mm256_unpackhi_ps(a, b); }
inline Vec low_pairs(Vec a, Vec b) { return _mm256_shuffle_ps(a, b, 0x44); }
inline Vec high_pairs(Vec a, Vec b) { return _mm256_shuffle_ps(a, b, 0xEE); }

}  // namespace fusewire
