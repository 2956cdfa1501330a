// The kernels of observe.py. They bin as calibration/binning.py does on the CPU, and give the same counts.
// A driver refuses PTX that claims a newer version than its own, so observe.ptx claims that of JetPack 5
// (CUDA 11.4, Xavier). ptxas checks the claim:
//
//     nvcc -ptx -arch=compute_75 observe.cu
//     sed -i 's/^.version .*/.version 7.4/; s/^.target .*/.target sm_72/' observe.ptx
//     ptxas -arch=sm_87 observe.ptx -o /dev/null

constexpr unsigned BINS = 4096;
constexpr unsigned INFINITY_BITS = 0x7f800000;
constexpr unsigned SMALLEST_AMAX_BITS = 0x0d800000;  // 2 ** -100

struct Tensor {
    const void* data;
    unsigned long long count;
    unsigned long long element_size;
};

struct Histogram {
    unsigned amax_bits;
    unsigned counts[BINS];
};

// Magnitudes compare as their bits do, and from INFINITY_BITS up they are not finite.
__device__ __forceinline__ unsigned magnitude_bits(const Tensor& tensor, unsigned long long index) {
    float value;
    if (tensor.element_size == 4) {
        value = static_cast<const float*>(tensor.data)[index];
    } else {
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<const unsigned short*>(tensor.data)[index]));
    }
    return __float_as_uint(value) & 0x7fffffff;
}

// One launch serves every tensor: each has `share` blocks in a row.
template <typename Visit>
__device__ __forceinline__ void for_each_finite(const Tensor* tensors, unsigned share, Visit visit) {
    const Tensor tensor = tensors[blockIdx.x / share];
    const unsigned long long first = blockIdx.x % share * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (unsigned long long index = first; index < tensor.count; index += share * blockDim.x) {
        const unsigned bits = magnitude_bits(tensor, index);
        if (bits < INFINITY_BITS) visit(bits);
    }
}

extern "C" __global__ void find_amax(const Tensor* tensors, Histogram* histograms, unsigned share) {
    __shared__ unsigned block_amax;
    if (threadIdx.x == 0) block_amax = 0;
    __syncthreads();
    unsigned amax = 0;
    for_each_finite(tensors, share, [&](unsigned bits) { amax = bits > amax ? bits : amax; });
    atomicMax(&block_amax, amax);
    __syncthreads();
    if (threadIdx.x == 0) atomicMax(&histograms[blockIdx.x / share].amax_bits, block_amax);
}

extern "C" __global__ void count_bins(const Tensor* tensors, Histogram* histograms, unsigned share) {
    __shared__ unsigned counts[BINS];
    Histogram& histogram = histograms[blockIdx.x / share];
#pragma unroll 1
    for (unsigned bin = threadIdx.x; bin < BINS; bin += blockDim.x) counts[bin] = 0;
    __syncthreads();
    // An amax with the biased exponent E lies below 2 ** (E - 126), so the scale is 2 ** (12 + 126 - E).
    const unsigned amax = histogram.amax_bits > SMALLEST_AMAX_BITS ? histogram.amax_bits : SMALLEST_AMAX_BITS;
    const float scale = __uint_as_float((127 + 12 + 126 - (amax >> 23)) << 23);
    for_each_finite(tensors, share, [&](unsigned bits) {
        atomicAdd(&counts[static_cast<unsigned>(__uint_as_float(bits) * scale)], 1u);
    });
    __syncthreads();
#pragma unroll 1
    for (unsigned bin = threadIdx.x; bin < BINS; bin += blockDim.x) {
        if (counts[bin]) atomicAdd(&histogram.counts[bin], counts[bin]);
    }
}
