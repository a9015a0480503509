/* What driver.c shares with the other files. */
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif
int standin_use_device(void); /* gives the current device a context, and returns its number */
cudaError_t standin_sticky_error(void); /* cudaSuccess until standin_fail is called */
#ifdef __cplusplus
}
#endif
