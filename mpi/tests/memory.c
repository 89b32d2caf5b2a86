/* MPI_Alloc_mem and window memory: reuse, lazy commit, oversized requests, and forked children. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MIB = 1 << 20, SPARSE_LEN = 256 * MIB };

static size_t measure_resident_len(void *start, size_t len) {
    size_t page_size = sysconf(_SC_PAGESIZE), resident_len = 0;
    unsigned char *flags = malloc(len / page_size);
    CHECK(!mincore(start, len, flags));
    for (size_t index = 0; index < len / page_size; index++) resident_len += (flags[index] & 1) * page_size;
    free(flags);
    return resident_len;
}

static void test_reuse(void) {
    char *first, *second;
    MPI_Alloc_mem(4 * MIB, MPI_INFO_NULL, &first);
    memset(first, 7, 4 * MIB);
    MPI_Free_mem(first);
    MPI_Alloc_mem(4 * MIB, MPI_INFO_NULL, &second);
    /* The block was neither purged nor zeroed. */
    CHECK(second == first && second[0] == 7 && second[4 * MIB - 1] == 7);
    MPI_Free_mem(second);
}

static void test_oversized_allocation(void) {
    void *memory;
    int error_class;
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Alloc_mem((MPI_Aint)1 << 45, MPI_INFO_NULL, &memory), &error_class);
    CHECK(error_class == MPI_ERR_NO_MEM);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
}

/* A hint that is not a power of two is ignored. */
static void test_alignment(const char *hint, uintptr_t expected) {
    void *blocks[8];
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpi_minimum_memory_alignment", hint);
    for (int index = 0; index < 8; index++) {
        MPI_Alloc_mem(28, info, &blocks[index]);
        CHECK((uintptr_t)blocks[index] % expected == 0);
    }
    for (int index = 0; index < 8; index++) MPI_Free_mem(blocks[index]);
    MPI_Info_free(&info);
}

static void test_sparse_memory_and_fork(void) {
    char *allocated, *private_part, *shared_part;
    int status, pipe_ends[2];
    MPI_Win private_window, shared_window;
    MPI_Comm node;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Alloc_mem(SPARSE_LEN, MPI_INFO_NULL, &allocated);
    MPI_Win_allocate(SPARSE_LEN, 1, MPI_INFO_NULL, WORLD, &private_part, &private_window);
    MPI_Win_allocate_shared(SPARSE_LEN, 1, MPI_INFO_NULL, node, &shared_part, &shared_window);
    allocated[MIB] = private_part[MIB] = shared_part[MIB] = 1;

    CHECK(!pipe(pipe_ends));
    pid_t child = fork();
    if (child == 0) {
        char byte;
        close(pipe_ends[1]);
        int is_ok = read(pipe_ends[0], &byte, 1) == 0 && allocated[MIB] == 1 && private_part[MIB] == 1 && shared_part[MIB] == 2;
        allocated[MIB] = private_part[MIB] = shared_part[MIB] = 3;
        MPI_Free_mem(allocated);
        exit(!is_ok);
    }
    allocated[MIB] = private_part[MIB] = shared_part[MIB] = 2;
    close(pipe_ends[0]);
    close(pipe_ends[1]);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(allocated[MIB] == 2 && private_part[MIB] == 2 && shared_part[MIB] == 3);

    CHECK(measure_resident_len(allocated, SPARSE_LEN) < SPARSE_LEN / 16);
    CHECK(measure_resident_len(private_part, SPARSE_LEN) < SPARSE_LEN / 16);
    CHECK(measure_resident_len(shared_part, SPARSE_LEN) < SPARSE_LEN / 16);
    MPI_Win_free(&shared_window);
    MPI_Win_free(&private_window);
    MPI_Free_mem(allocated);
    MPI_Comm_free(&node);
}

static void test(void) {
    test_reuse();
    test_oversized_allocation();
    test_alignment("4096", 4096);
    test_alignment("100", 64);
    test_sparse_memory_and_fork();
}
