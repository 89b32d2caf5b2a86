/* Rank 0 ends the job from a handler, while rank 1 sleeps outside MPI.
   argv[1] is what the handler interrupts, and argv[2] is what it calls. */
#define _GNU_SOURCE
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const char *action;
static pthread_barrier_t stdin_locked;

static void end_job(void) {
    if (!strcmp(action, "abort")) MPI_Abort(MPI_COMM_WORLD, 23);
    if (!strcmp(action, "error")) MPI_Send(NULL, -1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    if (!strcmp(action, "barrier")) MPI_Barrier(MPI_COMM_WORLD);
    exit(24);
}

static void handle_signal(int number) { (void)number, end_job(); }
static void finalize(void) { MPI_Finalize(); }
static ssize_t raise_on_write(void *cookie, const char *data, size_t len) { return (void)cookie, (void)data, raise(SIGSEGV), len; }

/* As a thread that is blocked in a read of stdin. */
static void *lock_stdin(void *argument) {
    flockfile(stdin);
    pthread_barrier_wait(&stdin_locked);
    pause();
    return argument;
}

int main(int argc, char **argv) {
    const char *context = argv[1];
    int rank;
    pthread_t thread;
    action = argv[2];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1 && !strcmp(context, "progress_thread")) {
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(&rank, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
    while (rank == 1) pause();
    signal(SIGSEGV, handle_signal);
    void *inaccessible = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    printf("unflushed output, ");
    if (!strcmp(context, "engine") || !strcmp(context, "biased_engine")) {
        /* After some hundred calls the engine lock is biased to this thread. */
        for (int index = 0, flag; index < (context[0] == 'b' ? 2000 : 0); index++)
            MPI_Iprobe(1, 0, MPI_COMM_WORLD, &flag, MPI_STATUS_IGNORE);
        atexit(finalize);
        MPI_Send(inaccessible, 8, MPI_INT, 1, 0, MPI_COMM_WORLD);
    } else if (!strcmp(context, "progress_thread")) {
        MPI_Request request;
        MPI_Irecv(inaccessible, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
        MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
        pause();
    } else if (!strcmp(context, "malloc")) {
        /* glibc prints these statistics with the arena locked. The allocations empty the thread's cache. */
        stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = raise_on_write});
        setvbuf(stderr, NULL, _IONBF, 0);
        for (int index = 0; index < 64 * 8; index++) *(volatile char *)malloc(16 * (index % 64) + 8) = 0;
        malloc_stats();
    } else if (!strcmp(context, "stdio")) {
        flockfile(stdout);
        raise(SIGSEGV);
    } else if (!strcmp(context, "stdin")) {
        pthread_barrier_init(&stdin_locked, NULL, 2);
        pthread_create(&thread, NULL, lock_stdin, NULL);
        pthread_barrier_wait(&stdin_locked);
        raise(SIGSEGV);
    } else {
        atexit(end_job);
    }
    return 0;
}
