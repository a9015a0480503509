/* Calls that only have to succeed. No headers, so that unused arguments can be left out. */
#define SUCCEEDS(name) \
    int name(void) { return 0; }
#define LAUNCHES(name) \
    int name(void) { return standin_use_device(), standin_sticky_error(); }
int standin_use_device(void), standin_sticky_error(void);

LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaGraphLaunch)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaFuncGetAttributes)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2)
int cublasCreate_v2(void **handle) {
    *handle = handle;
    return 0;
}
int cuCtxGetCurrent(void **context) {
    *context = context;
    return 0;
}
int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return 0;
}
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -3;
    return 0;
}
int cudaDeviceCanAccessPeer(int *can) {
    *can = 0;
    return 0;
}
int cudaDeviceGetAttribute(int *value) {
    *value = 1;
    return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 1;
    return 0;
}
