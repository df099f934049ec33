// The product of 64 rows and one or two blocks of weights, all 128 deep, by a group of four warps.
#pragma once

#include "instructions.cuh"

// A thread's share of 64 x 128 sums: 32 columns of an upper row, and of a lower one 8 further on.
struct Sums {
  float values[64];

  DEVICE float& at(int row, int column) { return values[column / 2 * 4 + row * 2 + column % 2]; }
};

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
  begin_products();
  multiply_quarter<0>(product, rows, weights);
  multiply_quarter<1>(product, rows, weights);
  multiply_quarter<2>(product, rows, weights);
  multiply_quarter<3>(product, rows, weights);
  commit_products();
}

DEVICE void wait_for_product(Sums& product) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_OF(product.values)::"memory");
}

// Both blocks in one instruction, which reads the rows only once.
template <int QUARTER>
DEVICE void multiply_quarter(Sums& left, Sums& right, Word rows, Word weights, Word adds) {
  constexpr int DEPTH = QUARTER * 32 / OPERAND_UNIT;
  asm volatile(
      "{ .reg .b64 rows, weights; .reg .pred adds; setp.ne.u32 adds, %130, 0;"
      "mov.b64 rows, {%128, 0x40000040}; mov.b64 weights, {%129, 0x40000040};"
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13,"
      "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27,"
      "%28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41,"
      "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55,"
      "%56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69,"
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83,"
      "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97,"
      "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125,"
      "%126, %127"
      "}, rows, weights, adds, 1, 1; }"
      : ALL_OF(left.values), ALL_OF(right.values)
      : "r"(rows + DEPTH), "r"(weights + DEPTH), "r"(adds));
}

// With `adds` the product is added to the sums, and otherwise it replaces them.
DEVICE void start_products(Sums& left, Sums& right, Word rows, Word weights, bool adds) {
  begin_products();
  multiply_quarter<0>(left, right, rows, weights, adds);
  multiply_quarter<1>(left, right, rows, weights, true);
  multiply_quarter<2>(left, right, rows, weights, true);
  multiply_quarter<3>(left, right, rows, weights, true);
  commit_products();
}

DEVICE void wait_for_products(Sums& left, Sums& right) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : ALL_OF(left.values), ALL_OF(right.values)::"memory");
}

// Sums that are set aside, in bf16 since no more registers are left.
struct Carried {
  Word twos[32];

  DEVICE void add(const Sums& sums) {
    UNROLLED for (int n = 0; n < 32; n++) {
      twos[n] = add_two_bf16(twos[n], two_bf16(sums.values[2 * n], sums.values[2 * n + 1]));
    }
  }

  DEVICE void add_to(Sums& sums) const {
    UNROLLED for (int n = 0; n < 32; n++) {
      sums.values[2 * n] += first_bf16(twos[n]);
      sums.values[2 * n + 1] += second_bf16(twos[n]);
    }
  }
};

DEVICE void add_scaled(Sums& total, Sums& product, float for_upper, float for_lower) {
  UNROLLED for (int column = 0; column < 32; column++) {
    total.at(0, column) = fmaf(product.at(0, column), for_upper, total.at(0, column));
    total.at(1, column) = fmaf(product.at(1, column), for_lower, total.at(1, column));
  }
  asm volatile("" : ALL_OF(total.values));  // Not later, when the next product needs the registers.
}
