// Takes the place of libcuda at the launcher level. It reports each tensor map that the GEMM's own
// host code asks for, and each launch, as a line of JSON. Nothing runs.
#include <cuda.h>
#include <stdio.h>

static void (*listener)(char const* json);

void rig_listen(void (*function)(char const* json)) { listener = function; }

void rig_report(char const* json) {
  if (listener) listener(json);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, cuuint64_t const* sizes, cuuint64_t const* strides,
                                cuuint32_t const* box, cuuint32_t const* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  int const bits = type == CU_TENSOR_MAP_DATA_TYPE_UINT8     ? 8
                   : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 32
                   : type >= CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B ? 4
                                                                  : 16;
  char text[512], *end = text;
  end += sprintf(end, "{\"map\": {\"address\": %zu, \"bits\": %d, \"sizes\": [", (size_t)address, bits);
  for (unsigned i = 0; i < rank; ++i) end += sprintf(end, i ? ", %zu" : "%zu", (size_t)sizes[i]);
  end += sprintf(end, "], \"strides\": [");
  for (unsigned i = 1; i < rank; ++i) end += sprintf(end, i > 1 ? ", %zu" : "%zu", (size_t)strides[i - 1]);
  sprintf(end, "]}}");
  rig_report(text);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(CUlaunchConfig const* launch, CUfunction kernel, void** a, void** b) {
  int pdl = 0;
  for (unsigned i = 0; i < launch->numAttrs; ++i) {
    if (launch->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      pdl = launch->attrs[i].value.programmaticStreamSerializationAllowed;
    }
  }
  rig_report(pdl ? "{\"launch\": {\"pdl\": true}}" : "{\"launch\": {\"pdl\": false}}");
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = NULL, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return *id = 0, CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, void const* image) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, char const* name) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int v) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, char const** text) { return *text = "", CUDA_SUCCESS; }
