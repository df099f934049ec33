// The product of 64 rows of weights in registers and up to 128 rows in shared memory, in bf16.
#pragma once

#include "instructions.cuh"

// A thread's share of the sums. It has an upper and a lower row of weights, and of every eight rows
// of input two neighbours.
struct Sums {
  float values[64];

  DEVICE float at(int weights, int eight, int neighbour) const {
    return values[4 * eight + 2 * weights + neighbour];
  }
};

// The sums that a product of so many rows has.
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"

// The constant says that rows are 128 swizzled bytes, and that eight of them take 1024.
#define MULTIPLY_IF(COUNT)                                                                 \
  if constexpr (ROWS == COUNT) {                                                           \
    asm volatile("{ .reg .b64 rows; mov.b64 rows, {%68, 0x40000040};"                      \
                 "wgmma.mma_async.sync.aligned.m64n" #COUNT "k16.f32.bf16.bf16"            \
                 " {" SUMS_##COUNT "}, {%64, %65, %66, %67}, rows, 1, 1, 1, 0; }"          \
                 : ALL_OF(sums.values)                                                     \
                 : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(rows)); \
  }

// A group's product, 16 deep. Of that, a thread has two pairs for each of its rows of weights.
template <int ROWS>
DEVICE void add_product(Sums& sums, const Word* upper, const Word* lower, Word rows) {
  MULTIPLY_IF(16) MULTIPLY_IF(32) MULTIPLY_IF(48) MULTIPLY_IF(64)
  MULTIPLY_IF(80) MULTIPLY_IF(96) MULTIPLY_IF(112) MULTIPLY_IF(128)
}

// A warp's own product, for 8 rows.
DEVICE void add_product(Sums& sums, int eight, const Word* upper, const Word* lower,
                        const Word* rows) {
  float* at = sums.values + 4 * eight;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(at[0]), "+f"(at[1]), "+f"(at[2]), "+f"(at[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(rows[0]), "r"(rows[1]));
}

// Each lane names 16 bytes of one row, and gets two values of each of four matrices of 8 x 8.
DEVICE void load_matrices(Word (&to)[4], Word from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
}

DEVICE void wait_for_all_but_the_last_commit() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

DEVICE void wait_for_products(Sums (&sums)[2]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : ALL_OF(sums[0].values), ALL_OF(sums[1].values)::"memory");
}
