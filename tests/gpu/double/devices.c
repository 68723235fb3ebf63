/* The double's calls that find and choose a device. */
#include "tests/gpu/double/state.h"

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration";
    case cudaErrorInsufficientDriver: return "insufficient driver";
    case cudaErrorNoDevice: return "no device";
    case cudaErrorInvalidDevice: return "invalid device";
    case cudaErrorInvalidResourceHandle: return "invalid handle";
    case cudaErrorIllegalAddress: return "illegal address";
    case cudaErrorLaunchFailure: return "launch failure";
    case cudaErrorUnknown: break;
    }
    return "unknown error";
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = (int)double_state.settings.driver;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    cudaError_t result = api_call_begin(CALL_ON_DRIVER);
    if (!result) *count = (int)double_state.settings.devices;
    return api_call_end(result);
}

static cudaError_t check_device(int device)
{
    if (device >= 0 && device < (int)double_state.settings.devices) return cudaSuccess;
    return misuse(cudaErrorInvalidDevice, "there is no device %d", device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device)
{
    cudaError_t result = api_call_begin(CALL_ON_DRIVER);
    if (!result) result = check_device(device);
    if (!result) *properties = (cudaDeviceProp){.name = "CUDA test double", .major = 7, .minor = 5};
    return api_call_end(result);
}

cudaError_t cudaSetDevice(int device)
{
    cudaError_t result = api_call_begin(CALL_ON_DRIVER);
    if (!result) result = check_device(device);
    if (!result) current_device = device;
    return api_call_end(result);
}
