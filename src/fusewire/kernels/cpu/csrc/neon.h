// The instructions that vectors.h builds on, in AArch64's NEON.
#pragma once

#include <arm_neon.h>

#include <cstring>

namespace fusewire {

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec sqrt(Vec a) { return vsqrtq_f32(a); }
inline Vec at_least(Vec a, Vec low) { return vmaxq_f32(a, low); }
inline Vec at_most(Vec a, Vec high) { return vminq_f32(a, high); }
inline bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }

inline Vec load_halves(const void* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t*)from))); }
inline void store_halves(void* to, Vec a) { vst1_u16((uint16_t*)to, vreinterpret_u16_f16(vcvt_f16_f32(a))); }

inline Words load_shorts(const void* from) { return Words(vmovl_u16(vld1_u16((const uint16_t*)from))); }
inline void store_shorts(void* to, Words a) { vst1_u16((uint16_t*)to, vmovn_u32(uint32x4_t(a))); }

inline Ints load_bytes(const void* from) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes)))));
}
inline void store_bytes(void* to, Ints a) {
  int16x4_t shorts = vmovn_s32(int32x4_t(a));
  uint32_t bytes = vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
  std::memcpy(to, &bytes, sizeof bytes);
}

inline Vec load_quads(const float* from, Index) { return vld1q_f32(from); }
template <int kQuad>
inline Quad quad_of(Vec a) {
  return a;
}

inline Vec zip_low(Vec a, Vec b) { return vzip1q_f32(a, b); }
inline Vec zip_high(Vec a, Vec b) { return vzip2q_f32(a, b); }
inline Vec low_pairs(Vec a, Vec b) { return vcombine_f32(vget_low_f32(a), vget_low_f32(b)); }
inline Vec high_pairs(Vec a, Vec b) { return vcombine_f32(vget_high_f32(a), vget_high_f32(b)); }

}  // namespace fusewire
