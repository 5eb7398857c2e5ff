// The instructions that vectors.h builds on, in AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

namespace fusewire {

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec sqrt(Vec a) { return _mm512_sqrt_ps(a); }
inline Vec at_least(Vec a, Vec low) { return _mm512_max_ps(low, a); }
inline Vec at_most(Vec a, Vec high) { return _mm512_min_ps(high, a); }
inline bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }

inline Vec load_halves(const void* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u*)from)); }
inline void store_halves(void* to, Vec a) {
  _mm256_storeu_si256((__m256i_u*)to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

inline Words load_shorts(const void* from) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i_u*)from)));
}
inline void store_shorts(void* to, Words a) { _mm256_storeu_si256((__m256i_u*)to, _mm512_cvtepi32_epi16(__m512i(a))); }

inline Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i_u*)from))); }
inline void store_bytes(void* to, Ints a) { _mm_storeu_si128((__m128i_u*)to, _mm512_cvtepi32_epi8(__m512i(a))); }

inline Vec load_quads(const float* from, Index stride) {
  __m512 all = _mm512_castps128_ps512(_mm_loadu_ps(from));
  all = _mm512_insertf32x4(all, _mm_loadu_ps(from + stride), 1);
  all = _mm512_insertf32x4(all, _mm_loadu_ps(from + 2 * stride), 2);
  return _mm512_insertf32x4(all, _mm_loadu_ps(from + 3 * stride), 3);
}
template <int kQuad>
inline Quad quad_of(Vec a) {
  return kQuad == 0 ? _mm512_castps512_ps128(a) : _mm512_extractf32x4_ps(a, kQuad);
}

inline Vec zip_low(Vec a, Vec b) { return _mm512_unpacklo_ps(a, b); }
inline Vec zip_high(Vec a, Vec b) { return _mm512_unpackhi_ps(a, b); }
inline Vec low_pairs(Vec a, Vec b) { return _mm512_shuffle_ps(a, b, 0x44); }
inline Vec high_pairs(Vec a, Vec b) { return _mm512_shuffle_ps(a, b, 0xEE); }

}  // namespace fusewire
