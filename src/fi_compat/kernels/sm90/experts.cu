// Both GEMMs of a layer on Hopper, in one launch.
//
// Each multiprocessor runs one block until the work is gone. Its twelve warps have four jobs:
//
//   warp 0      scheduling.cuh   claims the next item of work, and posts it
//   warp 1      scheduling.cuh   tells the other blocks which rows of the first GEMM are done
//   warps 2, 3  loading.cuh      fill a ring of stages in shared memory
//   warps 4-11  multiplying.cuh  two groups, which multiply and store the result
//
// The second GEMM's weights start to load while other blocks finish the first GEMM.
//
// kernel.py defines the macros for a layer, such as LOCAL, TOP_K, HIDDEN and INNER. They also pick
// the parts that differ between layers: the activation from activations.cuh, the loading and
// multiplying from fp8/ or fp4/, and for FP8 the kind of scales from fp8/scaling.cuh.

#include "scheduling.cuh"
#if FOUR_BITS
#include "fp4/loading.cuh"
#include "fp4/multiplying.cuh"
#else
#include "fp8/loading.cuh"
#include "fp8/multiplying.cuh"
#endif

// Memory would be idle while the router ends. So L2 gets the first step of this block's first item,
// on the guess that every expert has a few rows. More steps gain nothing.
DEVICE void prefetch_first_weights(const Arguments& arguments, int side) {
  const int expert = blockIdx.x / parts_of(GATE_UP), part = blockIdx.x % parts_of(GATE_UP);
  if (expert < LOCAL && is_elected_lane()) {
    arguments.gate_up.prefetch(matrix_of(GATE_UP, expert, side), block_of(GATE_UP, part, side));
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
    hopper_experts(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) Byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    arguments.gate_up.prefetch_map();
    arguments.down.prefetch_map();
  }
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 2 || warp == 3) prefetch_first_weights(arguments, warp - 2);
  sync_cluster();
  wait_for_previous_kernel_and_let_next_start();

  // The launch gives each thread 168 registers. 56 + 224 + 224 is the same in all.
  if (warp < 4) {
    give_up_registers<56>();
    if (warp == 0) {
      schedule(shared, arguments);
    } else if (warp == 1) {
      report(shared, arguments);
    } else {
      load(shared, arguments, warp - 2);
    }
  } else {
    take_registers<224>();
    multiply(shared, arguments, warp / 4 - 1);
  }
  sync_cluster();  // The other block may still signal this one's barriers.
}
