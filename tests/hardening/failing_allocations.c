/* Preloaded, this refuses one chosen request for memory or a thread by rowband's compiled modules.
 * Everything else in the process is served as usual. For glibc. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);

/* Counts our requests down. The one that brings it to 0 is refused. */
long requests_until_failure;

static int is_refused(void *caller) {
    Dl_info found;
    return requests_until_failure > 0 && dladdr(caller, &found)
        && strstr(found.dli_fname, "/engine/_") && --requests_until_failure == 0;
}

#define REFUSED is_refused(__builtin_return_address(0))

void *calloc(size_t count, size_t size) { return REFUSED ? NULL : __libc_calloc(count, size); }

int posix_memalign(void **data, size_t alignment, size_t size) {
    return REFUSED || !(*data = __libc_memalign(alignment, size)) ? ENOMEM : 0;
}

void *mmap64(void *at, size_t size, int access, int flags, int file, off64_t offset) {
    return REFUSED ? MAP_FAILED : (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *data) {
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    return REFUSED ? EAGAIN : create(thread, how, run, data);
}
