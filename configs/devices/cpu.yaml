# Any CPU. `auto` is cpu_amx where AMX is present and granted, else cpu_generic.
device: cpu
backend: auto
# threads: 1                        # the default is the cores that this process may use
# backend_options: {max_isa: avx2}  # scalar, sse4, avx2, avx512, amx or neon
