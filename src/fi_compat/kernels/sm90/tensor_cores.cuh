// The product of 64 rows and a block of weights, both 128 deep, by a group of four warps.
#pragma once

#include "instructions.cuh"

// A thread's share of 64 x 128 sums: 32 columns of an upper row, and of a lower one 8 further on.
struct Sums {
  float values[64];

  DEVICE float& at(int row, int column) { return values[column / 2 * 4 + row * 2 + column % 2]; }
};

#define EIGHT(v, n)                                                                     \
  "+f"(v[n]), "+f"(v[n + 1]), "+f"(v[n + 2]), "+f"(v[n + 3]), "+f"(v[n + 4]), "+f"(v[n + 5]), \
      "+f"(v[n + 6]), "+f"(v[n + 7])
#define ALL_OF(v)                                                                          \
  EIGHT(v, 0), EIGHT(v, 8), EIGHT(v, 16), EIGHT(v, 24), EIGHT(v, 32), EIGHT(v, 40), EIGHT(v, 48), \
      EIGHT(v, 56)

// The tensor cores address shared memory in units of 16 bytes, within their own block.
constexpr int OPERAND_UNIT = 16;
DEVICE Word operand_at(const void* shared) { return address_of(shared) / OPERAND_UNIT % 0x4000; }

// The constant says that rows are 128 swizzled bytes, and that eight of them take 1024.
// The first quarter overwrites the sums. Naming them as inputs too keeps them in one place, without
// which registers spill.
template <int QUARTER>
DEVICE void multiply_quarter(Sums& sums, Word rows, Word weights) {
  constexpr int DEPTH = QUARTER * 32 / OPERAND_UNIT;
  asm volatile(
      "{ .reg .b64 rows, weights;"
      "mov.b64 rows, {%64, 0x40000040}; mov.b64 weights, {%65, 0x40000040};"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"
      " %0,  %1,  %2,  %3,  %4,  %5,  %6,  %7,  %8,  %9, %10, %11, %12, %13, %14, %15,"
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, rows, weights, %66, 1, 1; }"
      : ALL_OF(sums.values)
      : "r"(rows + DEPTH), "r"(weights + DEPTH), "n"(QUARTER > 0 ? 1 : 0));
}

DEVICE void start_product(Sums& product, Word rows, Word weights) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  multiply_quarter<0>(product, rows, weights);
  multiply_quarter<1>(product, rows, weights);
  multiply_quarter<2>(product, rows, weights);
  multiply_quarter<3>(product, rows, weights);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

DEVICE void wait_for_product(Sums& product) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_OF(product.values)::"memory");
}

DEVICE void add_scaled(Sums& total, Sums& product, float for_upper, float for_lower) {
  UNROLLED for (int column = 0; column < 32; column++) {
    total.at(0, column) = fmaf(product.at(0, column), for_upper, total.at(0, column));
    total.at(1, column) = fmaf(product.at(1, column), for_lower, total.at(1, column));
  }
  asm volatile("" : ALL_OF(total.values));  // Not later, when the next product needs the registers.
}
