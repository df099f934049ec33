// Takes the place of libcudart at the launcher level: every launch succeeds and nothing runs.

#define SUCCEEDS(name) \
  int name() { return 0; }

SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaLaunchKernelExC)
SUCCEEDS(cudaMemcpyAsync)
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamSynchronize)

void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

char const* cudaGetErrorName() { return "idle runtime"; }
char const* cudaGetErrorString() { return "idle runtime"; }

int cudaGetDevice(int* device) { return *device = 0; }

int cudaStreamIsCapturing(void* stream, int* status) { return *status = 0; }

// The values of a B200, by cudaDeviceAttr number.
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = 148; break;     // multiprocessors
    case 75: *value = 10; break;      // compute capability, major
    case 76: *value = 0; break;       // compute capability, minor
    case 97: *value = 232448; break;  // shared memory per block
    default: *value = 1024;
  }
  return 0;
}
