// Names for the PTX instructions that the kernel needs. NVRTC comes without CUDA's headers.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")

using Byte = unsigned char;
using Word = unsigned;
using Long = long long;
constexpr Word WHOLE_WARP = ~0u;

// Threads

DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that all lanes agree. It then keeps the value in a register of the warp's.
DEVICE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

DEVICE bool is_elected_lane() {
  Word elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The hardware's numbered barriers, for whole warps. `threads` counts those of both functions.
DEVICE void sync_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void wait_for_previous_kernel_and_let_next_start() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

template <int LEFT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT));
}

template <int IN_ALL>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(IN_ALL));
}

// Shared memory

DEVICE Word address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

DEVICE Word address_in_block(const void* shared, int rank) {
  Word address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(shared)), "r"(rank));
  return address;
}

// A phase ends when all arrivals and all expected bytes are in. Phases count from 0, and only their
// parity matters. A new barrier acts as if phase -1 had just ended.
struct Barrier {
  Long state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals)
                 : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  DEVICE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
                 : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  // After this thread's `copy_16_bytes` and `copy_float`, without waiting for them here.
  DEVICE void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address_of(this))
                 : "memory");
  }
  DEVICE void wait(Word phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(address_of(this)), "r"(phase % 2) : "memory");
  }
};

DEVICE void send_to_block(int rank, int& place, int value, Barrier& received) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(address_in_block(&place, rank)), "r"(value),
               "r"(address_in_block(&received, rank)) : "memory");
}

// TMA and the tensor cores need a fence before they read what threads have written.
DEVICE void fence_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_global_memory() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Global memory

#define L2_POLICY(name, priority)                                                \
  DEVICE Long name() {                                                           \
    Long policy;                                                                 \
    asm("createpolicy.fractional.L2::" priority ".b64 %0, 1.0;" : "=l"(policy)); \
    return policy;                                                               \
  }
L2_POLICY(evict_first, "evict_first")
L2_POLICY(evict_normally, "evict_normal")
L2_POLICY(evict_last, "evict_last")

DEVICE void store_16_bytes(Byte* to, const Word (&words)[4], Long policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(policy) : "memory");
}

DEVICE void store_8_bytes(Byte* to, Word first, Word second, Long policy) {
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(first),
               "r"(second), "l"(policy) : "memory");
}

DEVICE void copy_16_bytes(Word to, const Byte* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void copy_float(float& to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address_of(&to)), "l"(from)
               : "memory");
}

// Where `is_real` is false, these read nothing and write zeros.
#define COPY_OR_ZERO(how, bytes, to)                                                     \
  asm volatile("{ .reg .pred skips; setp.eq.u32 skips, %2, 0;"                           \
               "cp.async." how " [%0], [%1], " #bytes ", skips; }" ::"r"(to), "l"(from), \
               "r"(Word(is_real)) : "memory")

DEVICE void copy_16_bytes_or_zeros(Word to, const Byte* from, bool is_real) {
  COPY_OR_ZERO("cg.shared.global", 16, to);
}

// L2 reads the whole line, whose rest is wanted soon.
DEVICE void copy_word_or_zero(Word to, const void* from, bool is_real) {
  COPY_OR_ZERO("ca.shared.global.L2::128B", 4, to);
}

DEVICE int load_acquiring(const int* from) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void add_releasing(int* to, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// A TMA descriptor. tensor_maps.py makes them. Each copy brings one box.
struct alignas(64) TensorMap {
  Byte opaque[128];

  DEVICE void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

#define COPY_BOX(dimensions) \
  "cp.async.bulk.tensor." dimensions ".shared::cluster.global.mbarrier::complete_tx::bytes"
#define PREFETCH_BOX(dimensions) "cp.async.bulk.prefetch.tensor." dimensions ".L2.global"

struct RowMap : TensorMap {
  DEVICE void copy(Byte* to, int row, int column, Barrier& landed) const {
    asm volatile(COPY_BOX("2d") " [%0], [%1, {%2, %3}], [%4];" ::"r"(address_of(to)), "l"(this),
                 "r"(column), "r"(row), "r"(address_of(&landed)) : "memory");
  }
};

// Tensor cores

// The operands for 64 sums.
#define EIGHT(v, n)                                                                     \
  "+f"(v[n]), "+f"(v[n + 1]), "+f"(v[n + 2]), "+f"(v[n + 3]), "+f"(v[n + 4]), "+f"(v[n + 5]), \
      "+f"(v[n + 6]), "+f"(v[n + 7])
#define ALL_OF(v)                                                                          \
  EIGHT(v, 0), EIGHT(v, 8), EIGHT(v, 16), EIGHT(v, 24), EIGHT(v, 32), EIGHT(v, 40), EIGHT(v, 48), \
      EIGHT(v, 56)

// The tensor cores address shared memory in units of 16 bytes, within their own block.
constexpr int OPERAND_UNIT = 16;
DEVICE Word operand_at(const void* shared) { return address_of(shared) / OPERAND_UNIT % 0x4000; }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Arithmetic

// Unlike fminf and fmaxf, these two keep NaN.
DEVICE float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

DEVICE float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

DEVICE float quick_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// As Triton divides.
DEVICE float reciprocal(float value) {
  asm("div.full.f32 %0, 1.0, %0;" : "+f"(value));
  return value;
}

DEVICE Word two_bf16(float first, float second) {
  Word word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
}

DEVICE Word add_two_bf16(Word first, Word second) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

DEVICE Word multiply_two_bf16(Word first, Word second) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

DEVICE float first_bf16(Word two) { return __uint_as_float(two << 16); }
DEVICE float second_bf16(Word two) { return __uint_as_float(two & 0xffff0000); }

DEVICE Word four_fp8(float first, float second, float third, float fourth) {
  Word word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}
