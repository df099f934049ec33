// Linked with --wrap, so that this module alone is told that the GPU has compute capability 10.0.
#include <cuda_runtime.h>

extern "C" {
cudaError_t __real_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaError_t const status = __real_cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = 0;
  return status;
}
}
