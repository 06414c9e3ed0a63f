/* Importing this module makes NumPy end every array at a page that may not be touched, and fill it
 * with NaN. AddressSanitizer alone would miss masked vector loads and stores, which it cannot see.
 * The sanitizer watches the bytes before the array. */
#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

static size_t page;

/* A mapping holds the array's size, a gap, the array and the guard page. */
static size_t bytes_before_guard(size_t size) { return (size + 64 + page - 1) / page * page; }
static char *mapping_of(void *data) { return (char *)(((size_t)data - 64) / page * page); }

static void *take_zeros(void *context, size_t count, size_t item_size) {
    size_t size = count * item_size, open = bytes_before_guard(size);
    char *base = mmap(NULL, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (base == MAP_FAILED) return NULL;
    if (mprotect(base + open, page, PROT_NONE)) abort();
    *(size_t *)base = size;
    ASAN_POISON_MEMORY_REGION(base + 8, open - size - 8);
    return base + open - size;
}

static void *take(void *context, size_t size) {
    void *data = take_zeros(context, size, 1);
    return data ? memset(data, 0xff, size) : NULL;
}

static void give_back(void *context, void *data, size_t ignored) {
    if (!data) return;
    char *base = mapping_of(data);
    ASAN_UNPOISON_MEMORY_REGION(base, (char *)data - base);
    munmap(base, bytes_before_guard(*(size_t *)base) + page);
}

static void *resize(void *context, void *data, size_t size) {
    void *moved = take(context, size);
    if (!data || !moved) return moved;
    size_t before = *(size_t *)mapping_of(data);
    memcpy(moved, data, before < size ? before : size);
    give_back(context, data, before);
    return moved;
}

static PyDataMem_Handler handler = {"guard_pages", 1, {NULL, take, take_zeros, resize, give_back}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "guard_pages"};

PyMODINIT_FUNC PyInit_guard_pages(void) {
    import_array();
    page = sysconf(_SC_PAGESIZE);
    if (!PyDataMem_SetHandler(PyCapsule_New(&handler, "mem_handler", NULL))) return NULL;
    return PyModule_Create(&module);
}
