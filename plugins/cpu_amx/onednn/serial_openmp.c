/* The OpenMP calls that oneDNN makes, for a team of one thread, under the names that isolate.cmake
 * gives them. With these in place of libgomp it can neither start a thread nor hang after a fork,
 * and the engine's own OpenMP settings are never read or changed. */
#include <stdbool.h>

int moer_omp_get_max_threads(void) { return 1; }
int moer_omp_get_num_threads(void) { return 1; }
int moer_omp_get_thread_num(void) { return 0; }
int moer_omp_in_parallel(void) { return 0; }

/* The caller runs its own share of the region between these two. */
void moer_GOMP_parallel_start(void (*region)(void*), void* data, unsigned threads) {
  (void)region, (void)data, (void)threads;
}
void moer_GOMP_parallel_end(void) {}
void moer_GOMP_barrier(void) {}

/* The one thread's first share of a loop is all of it. */
bool moer_GOMP_loop_static_start(long start, long end, long step, long chunk, long* from,
                                 long* to) {
  (void)chunk;
  *from = start;
  *to = end;
  return step > 0 ? start < end : start > end;
}
bool moer_GOMP_loop_static_next(long* from, long* to) {
  (void)from, (void)to;
  return false;
}
void moer_GOMP_loop_end_nowait(void) {}
