# An NVIDIA GPU. `cuda:1` names the second one.
device: cuda
