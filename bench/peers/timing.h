/* Allocation, validation and timing for mpi_baseline.c and patterns.c. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD
enum { BATCH_COUNT = 5 };

static int rank, rank_count, uses_heap;
static size_t bytes;

static double get_seconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void require(int condition, const char *workload) {
    if (condition) return;
    fprintf(stderr, "rank %d: validation failed in %s\n", rank, workload);
    MPI_Abort(WORLD, 3);
}

static uint64_t *allocate(size_t size) {
    void *memory = NULL;
    if (uses_heap) require(!posix_memalign(&memory, 4096, size), "malloc");
    else MPI_Alloc_mem(size, MPI_INFO_NULL, &memory);
    return memset(memory, 0, size);
}

static void write_marker(uint64_t *words, uint64_t value) { words[0] = words[bytes / 8 - 1] = value; }
static int has_marker(const uint64_t *words, uint64_t value) {
    return words[0] == value && words[bytes / 8 - 1] == value;
}

/* Runs `batch` on every rank of `communicator`, and prints the median time per operation. */
static void measure(MPI_Comm communicator, void (*batch)(long rounds), double operations_per_round) {
    double samples[BATCH_COUNT];
    long rounds = 1;
    for (int sample_count = 0; sample_count < BATCH_COUNT;) {
        MPI_Barrier(communicator);
        double start = get_seconds();
        batch(rounds);
        double elapsed = get_seconds() - start;
        MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, communicator);
        if (sample_count == 0 && elapsed < 0.02) { rounds *= 2; continue; }
        int index = sample_count++;
        double sample = elapsed / rounds / operations_per_round;
        for (; index > 0 && samples[index - 1] > sample; index--) samples[index] = samples[index - 1];
        samples[index] = sample;
    }
    if (rank == 0) printf("%.1f\n", samples[BATCH_COUNT / 2] * 1e9);
}
