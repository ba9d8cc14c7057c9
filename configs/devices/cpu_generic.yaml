# Any CPU, with gate logits that depend on neither the batch nor the thread count.
device: cpu
backend: cpu_generic
