// What nvcc declares by itself, so that tidy.py can read a .cu file as plain C++.
#pragma once

#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <cmath>

#undef __launch_bounds__
#define __launch_bounds__(...)

int atomicAdd(int* address, int value);
unsigned __ballot_sync(unsigned mask, int vote);
unsigned __reduce_add_sync(unsigned mask, unsigned value);
unsigned __reduce_max_sync(unsigned mask, unsigned value);
unsigned __reduce_min_sync(unsigned mask, unsigned value);
unsigned __shfl_sync(unsigned mask, unsigned value, int lane);
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int bits);
void __syncthreads();
void __syncwarp();
