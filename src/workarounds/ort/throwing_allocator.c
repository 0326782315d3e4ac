/* The frame from which an allocator's failure is thrown, after its Rust code has returned. */

#include <stddef.h>
#include <stdint.h>

/* The twin of ThrowingAllocator in throwing_allocator.rs. */
struct allocator {
  uint32_t version;
  void *ort_callbacks[4];
  void *(*try_allocate)(const struct allocator *, size_t);
  void (*throw_bad_alloc)(void);
};

void *rustops_allocate_or_throw(const struct allocator *self, size_t bytes) {
  if (bytes == 0) return NULL;
  void *block = self->try_allocate(self, bytes);
  if (block == NULL) self->throw_bad_alloc();
  return block;
}
