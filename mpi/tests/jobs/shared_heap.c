/* The C allocation functions under `mpiexec --shared-heap`. With the argument `closed`, the program first closes the
 * heap's file descriptor and reuses its number. With `exhausted`, it first has no descriptor to spare. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static size_t page_size;

static int is_shared(const void *pointer) {
    char line[4096];
    uintptr_t start, end;
    int is_found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && start <= (uintptr_t)pointer && (uintptr_t)pointer < end)
            is_found = strstr(line, "memfd:farside") != NULL;
    fclose(maps);
    return is_found;
}

static int is_filled(const char *bytes, char value, size_t len) { return bytes[0] == value && !memcmp(bytes, bytes + 1, len - 1); }
static char *allocate_filled(char value, size_t len) { return memset(malloc(len), value, len); }

static size_t measure_resident_len(uintptr_t start, size_t len) {
    static unsigned char flags[512 * MIB / 4096];
    size_t resident_len = 0;
    CHECK(!mincore((void *)(start & -page_size), len, flags));
    for (size_t index = 0; index < len / page_size; index++) resident_len += (flags[index] & 1) * page_size;
    return resident_len;
}

static int wait_for_status(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return status;
}

static void test_sizes_and_alignment(void) {
    volatile size_t excessive_len = (size_t)1 << 62;
    char *small = malloc(16 * KIB - 1), *large = allocate_filled(1, 16 * KIB);
    void *result = NULL;
    CHECK(!is_shared(memset(small, 1, 16 * KIB - 1)) && is_shared(large));
    CHECK(malloc_usable_size(small) >= 16 * KIB - 1 && malloc_usable_size(large) >= 16 * KIB && !malloc_usable_size(NULL));
    for (size_t alignment = 8; alignment <= 4 * MIB; alignment *= 2) {
        CHECK(!posix_memalign(&result, alignment, 20001));
        void *blocks[] = {result, aligned_alloc(alignment, alignment), memalign(alignment, 1)};
        CHECK(is_shared(result) && is_shared(blocks[2]) == (alignment >= 4096));
        for (int index = 0; index < 3; index++) {
            CHECK((uintptr_t)blocks[index] % alignment == 0);
            free(memset(blocks[index], 1, malloc_usable_size(blocks[index])));
        }
    }
    CHECK((uintptr_t)(result = pvalloc(1)) % page_size == 0 && malloc_usable_size(result) >= page_size);
    free(result);
    CHECK(posix_memalign(&result, 24, MIB) == EINVAL && posix_memalign(&result, 4, MIB) == EINVAL);
    CHECK((errno = 0, !malloc(excessive_len)) && errno == ENOMEM && !calloc(excessive_len, 16));
    CHECK((errno = 0, !realloc(large, excessive_len)) && errno == ENOMEM && is_filled(large, 1, 16 * KIB));
    errno = EDOM;
    free(malloc(200 * MIB));
    CHECK(errno == EDOM && !realloc(large, 0));
    free(small);
}

static void test_calloc(void) {
    for (size_t len = 20 * KIB; len < 8 * MIB; len *= 4) {
        free(allocate_filled(1, len));
        char *zeroed = calloc(1, len);
        CHECK(is_filled(zeroed, 0, len));
        free(zeroed);
    }
}

static void test_realloc(void) {
    /* Two blocks that grow in turn are in each other's way. */
    char *blocks[2] = {NULL, NULL};
    size_t moved_len = 0;
    for (size_t len = 0; len < 2 * MIB; len += KIB)
        for (int index = 0; index < 2; index++) {
            uintptr_t previous = (uintptr_t)blocks[index];
            memset((blocks[index] = realloc(blocks[index], len + KIB)) + len, index + 1, KIB);
            moved_len += (uintptr_t)blocks[index] == previous ? 0 : len;
        }
    CHECK(moved_len < 16 * MIB && is_shared(blocks[0]));
    for (size_t len = 2 * MIB; len > 10; len /= 3)
        for (int index = 0; index < 2; index++) CHECK(is_filled(blocks[index] = realloc(blocks[index], len), index + 1, len));
    CHECK(!is_shared(blocks[0]));
    free(blocks[0]), free(blocks[1]);
}

static void test_sparse_memory(void) {
    char *sparse = calloc(200, MIB);
    sparse[0] = sparse[100 * MIB] = sparse[200 * MIB - 1] = 1;
    sparse = realloc(sparse, 500 * MIB);
    uintptr_t start = (uintptr_t)sparse;
    CHECK(sparse[0] == 1 && sparse[100 * MIB] == 1 && sparse[200 * MIB - 1] == 1 && sparse[50 * MIB] == 0);
    /* Without its descriptor, the heap cannot tell a hole from a page in swap. */
    CHECK(measure_resident_len(start, 500 * MIB) < 210 * MIB);
    free(sparse);
    CHECK(measure_resident_len(start + 2 * MIB, 490 * MIB) == 0);
    char *cached = allocate_filled(1, 8 * MIB);
    start = (uintptr_t)cached;
    free(cached);
    /* The kernel may fail to split the huge pages at both ends. */
    CHECK(malloc_trim(0) == 1 && measure_resident_len(start + 2 * MIB, 4 * MIB) == 0);
}

static void test_madvise(void) {
    char *pages = memset(valloc(4 * page_size), 1, 4 * page_size);
    CHECK(!madvise(pages + page_size, page_size, MADV_DONTNEED) && !madvise(pages + 3 * page_size, 1, MADV_FREE));
    CHECK(is_filled(pages, 1, page_size) && is_filled(pages + page_size, 0, page_size) && pages[2 * page_size] == 1);
    CHECK(madvise(pages + 1, page_size, MADV_DONTNEED) == -1 && errno == EINVAL && pages[1] == 1);
    free(pages);
}

static void test_freed_guard_page(void) {
    char *stack = valloc(MIB / 2);
    uintptr_t address = (uintptr_t)stack;
    CHECK(!mprotect(stack, page_size, PROT_NONE));
    free(stack);
    /* The heap still maps the page, and the kernel reports one that is protected as EFAULT. */
    CHECK(syscall(SYS_getcwd, address, page_size) > 0);
}

static size_t read_huge_page_len(void) {
    char line[256];
    size_t kib = 0;
    FILE *report = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, report)) sscanf(line, "ShmemPmdMapped: %zu", &kib);
    fclose(report);
    return kib * KIB;
}

/* A block that may be sparse gets a huge page once all of it has been touched. */
static void test_requested_huge_pages(void) {
    char *block = aligned_alloc(2 * MIB, 200 * MIB);
    char *dense_block = allocate_filled(1, 6 * MIB);
    size_t initial_len = read_huge_page_len();
    madvise(block, 200 * MIB, MADV_HUGEPAGE);
    memset(block + 2 * MIB, 1, 3 * MIB);
    /* If `dense_block` has no huge page, the system lacks them. */
    for (int round = 0; initial_len > 0 && read_huge_page_len() == initial_len; round++) CHECK(round < 1000 && !usleep(20000));
    CHECK(measure_resident_len((uintptr_t)block, 200 * MIB) < 64 * MIB);
    CHECK(is_filled(block + 2 * MIB, 1, 3 * MIB));
    free(block), free(dense_block);
}

static char *handler_block;
static void write_before_fork(void) { if (handler_block) free(allocate_filled(1, MIB)), handler_block[0] = 5; }
static void write_in_child(void) { if (handler_block) free(allocate_filled(1, MIB)), handler_block[1] = 6; }

static void test_fork(void) {
    char *block = allocate_filled(1, 3 * MIB), *cached = allocate_filled(1, 64 * KIB), *guarded = valloc(page_size), byte;
    int pipe_ends[2];
    handler_block = calloc(1, MIB);
    guarded[0] = 7;
    CHECK(!pipe(pipe_ends) && !mprotect(guarded, page_size, PROT_READ));
    free(cached);
    pid_t child = fork();
    if (child == 0) {
        close(pipe_ends[1]);
        CHECK(read(pipe_ends[0], &byte, 1) == 0 && is_filled(block, 1, 3 * MIB));
        CHECK(handler_block[0] == 5 && handler_block[1] == 6 && guarded[0] == 7);
        CHECK(read(open("/dev/zero", O_RDONLY), guarded, 1) == -1 && errno == EFAULT);
        free(allocate_filled(3, 64 * KIB));
        memset(block, 3, 3 * MIB);
        pid_t grandchild = fork();
        CHECK(is_filled(block = realloc(block, 4 * MIB), 3, 3 * MIB));
        free(block), free(handler_block);
        _exit(grandchild ? wait_for_status(grandchild) != 0 : 0);
    }
    memset(block, 2, 3 * MIB);
    cached = allocate_filled(2, 64 * KIB);
    close(pipe_ends[0]), close(pipe_ends[1]);
    CHECK(wait_for_status(child) == 0 && is_filled(block, 2, 3 * MIB) && is_filled(cached, 2, 64 * KIB));
    CHECK(handler_block[1] == 0 && !mprotect(guarded, page_size, PROT_READ | PROT_WRITE));
    free(block), free(cached), free(guarded), free(handler_block);
    handler_block = NULL;
}

static void fork_and_wait(void) {
    volatile int local = 1;
    pid_t child = fork();
    if (child == 0) _exit(local++ != 1);
    CHECK(wait_for_status(child) == 0 && local == 1);
}

static void *expect_fork_failure(void *argument) {
    CHECK(fork() == -1 && errno == ENOTSUP);
    return argument;
}

static void test_stack_in_heap(void) {
    static ucontext_t caller, coroutine;
    pthread_attr_t attributes;
    pthread_t thread;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = valloc(MIB), .ss_size = MIB};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, fork_and_wait, 0);
    swapcontext(&caller, &coroutine);
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, coroutine.uc_stack.ss_sp, MIB);
    CHECK(!pthread_create(&thread, &attributes, expect_fork_failure, NULL) && !pthread_join(thread, NULL));
    free(coroutine.uc_stack.ss_sp);
}

static _Atomic(size_t *) slots[16];

/* Each block holds its length at both ends, and is freed by whichever thread replaces it. */
static void *exchange_blocks(void *argument) {
    unsigned seed = (uintptr_t)argument;
    /* Allocation must not be a cancellation point. */
    pthread_cancel(pthread_self());
    for (int round = 0; round < 2000; round++) {
        size_t count = 2 + rand_r(&seed) % (256 << round % 11), *block = malloc(count * sizeof count);
        block[0] = block[count - 1] = count;
        if ((block = atomic_exchange(&slots[rand_r(&seed) % 16], block))) {
            count = block[0];
            block = realloc(block, (count + rand_r(&seed) % 9000) * sizeof count);
            CHECK(block[0] == count && block[count - 1] == count);
            free(block);
        }
    }
    return argument;
}

static void test_threads(void) {
    pthread_t threads[3];
    void *result;
    for (uintptr_t index = 0; index < 3; index++) CHECK(!pthread_create(&threads[index], NULL, exchange_blocks, (void *)index));
    for (int round = 0; round < 2; round++) fork_and_wait();
    for (uintptr_t index = 0; index < 3; index++) CHECK(!pthread_join(threads[index], &result) && result == (void *)index);
    for (int index = 0; index < 16; index++) free(slots[index]);
}

static void test_dlopen_and_exec(void) {
    void *library = dlopen("libstdc++.so.6", RTLD_NOW);
    void *(*operator_new)(size_t) = dlsym(library, "_Znwm");
    char *block = operator_new(MIB);
    CHECK(is_shared(block));
    ((void (*)(void *))dlsym(library, "_ZdlPv"))(block);
    dlclose(library);
    /* A program without MPI inherits the library, but keeps its ordinary heap. */
    CHECK(system("grep -q libfarside_heap /proc/self/maps && ! grep -q memfd /proc/self/maps") == 0);
}

static void test_communication(char *early_block) {
    int rank, size;
    MPI_Win window;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    char *late_block = allocate_filled(rank + 1, 40 * MIB);
    MPI_Win_create(early_block, MIB, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
    MPI_Put(late_block, MIB, MPI_BYTE, next, 0, MIB, MPI_BYTE, window);
    MPI_Win_unlock(next, window);
    MPI_Win_free(&window);
    CHECK(is_filled(early_block, previous + 1, MIB));
    MPI_Sendrecv(early_block, MIB, MPI_BYTE, previous, 0, late_block + MIB, MIB, MPI_BYTE, next, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(is_filled(late_block, rank + 1, 2 * MIB));
    free(late_block);
}

/* Replaces each descriptor of shared memory by an empty file, and returns that file. */
static int replace_heap_descriptors(void) {
    int file = fileno(tmpfile()), replaced_count = 0;
    for (int number = 0; number < 256; number++) {
        char path[32], target[64] = "";
        sprintf(path, "/proc/self/fd/%d", number);
        if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, "memfd:farside")) replaced_count += dup2(file, number) == number;
    }
    CHECK(replaced_count > 0);
    return file;
}

static void test_descriptor_limit(void) {
    int numbers[128], count = 0;
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}));
    while ((numbers[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
    char *block = allocate_filled(1, 20 * MIB);
    fork_and_wait();
    while (count > 0) close(numbers[--count]);
    CHECK(!is_shared(block) && is_filled(block = realloc(block, 21 * MIB), 1, 20 * MIB) && is_shared(block));
    free(block);
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    char *early_block = allocate_filled(0, MIB);
    int file = -1;
    struct stat status;
    page_size = sysconf(_SC_PAGESIZE);
    CHECK(is_shared(early_block) && !pthread_atfork(write_before_fork, NULL, write_in_child));
    if (!strcmp(mode, "exhausted")) test_descriptor_limit();
    if (!strcmp(mode, "closed")) {
        free(malloc(200 * MIB));
        file = replace_heap_descriptors();
        test_calloc(), test_fork(), test_madvise(), test_sparse_memory();
    }
    MPI_Init(NULL, NULL);
    test_communication(early_block);
    if (!*mode) test_sizes_and_alignment(), test_calloc(), test_realloc(), test_fork(), test_madvise(), test_threads();
    MPI_Finalize();
    if (!*mode) test_sparse_memory(), test_requested_huge_pages(), test_freed_guard_page(), test_stack_in_heap(), test_dlopen_and_exec();
    free(early_block);
    CHECK(file < 0 || (!fstat(file, &status) && status.st_size == 0 && lseek(file, 0, SEEK_CUR) == 0));
    puts("passed");
}
