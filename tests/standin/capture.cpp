// Just enough of stream capture for torch.cuda.CUDAGraph, one capture at a time. Captured work runs
// at once, and a replay does nothing. With STANDIN_STRICT_CAPTURE=1, a query of an event from any
// Python thread spoils the capture, as on ROCm before 7.2.1.
#include <atomic>
#include <cstdlib>

#include "streams.h"

namespace {
std::atomic<cudaStream_t> captured;
std::atomic<cudaStreamCaptureStatus> state{cudaStreamCaptureStatusNone};
std::atomic<unsigned long long> captures;
const auto GRAPH = (cudaGraph_t)&captures;  // any address will do
}  // namespace

bool query_spoils_capture() {
    if (!state || !atoi(getenv("STANDIN_STRICT_CAPTURE") ?: "0")) return false;
    auto active = cudaStreamCaptureStatusActive;
    return state.compare_exchange_strong(active, cudaStreamCaptureStatusInvalidated);
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    captured = stream, captures++, state = cudaStreamCaptureStatusActive;
    return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    bool is_whole = state.exchange(cudaStreamCaptureStatusNone) == cudaStreamCaptureStatusActive;
    *graph = is_whole ? GRAPH : nullptr;
    return is_whole ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    *status = stream == captured ? state.load() : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *) {
    if (id) *id = captures;
    if (graph) *graph = GRAPH;
    return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
    *count = 1;  // torch warns of an empty graph
    return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long) {
    *runnable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}
