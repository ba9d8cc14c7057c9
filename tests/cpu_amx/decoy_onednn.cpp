// An engine's oneDNN and OpenMP, under their real names. Any call into them ends the process.
#include <cstdlib>

extern "C" {
// The plugin calls these.
void dnnl_engine_create() { std::abort(); }
void dnnl_primitive_execute() { std::abort(); }
// oneDNN calls these itself: the second when ONEDNN_VERBOSE is set.
void omp_get_max_threads() { std::abort(); }
void dnnl_dt2str() { std::abort(); }
}
