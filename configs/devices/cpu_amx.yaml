# The gate on Intel AMX, or on AVX-512 without it. Other CPUs are refused.
device: cpu
backend: cpu_amx
