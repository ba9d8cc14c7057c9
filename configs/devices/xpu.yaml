# An Intel GPU, through SYCL. `xpu:1` names the second one.
device: xpu
# backend_options: {allow_cpu_device: true}  # take the OpenCL CPU device, for tests
