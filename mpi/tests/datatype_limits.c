/* Datatypes that describe terabytes, nest deeply or overflow. Flattening any of them would exhaust memory. */
#include "check.h"
#include <stddef.h>
#include <stdint.h>
#include <sys/resource.h>

struct particle { short species; double mass; };
enum { PARTICLE_SIZE = sizeof(short) + sizeof(double), EDGE = 1 << 13 };
static MPI_Datatype particle_type;

static MPI_Datatype commit_type(MPI_Datatype type) { return MPI_Type_commit(&type), type; }

static MPI_Datatype concatenate_types(MPI_Datatype first, MPI_Aint displacement, MPI_Datatype second) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, displacement}, (MPI_Datatype[]){first, second}, &type);
    return type;
}

/* `count` of `type` describe `particle_count` particles, of which the first two have indices 2 and `2 + step`. */
static void check_huge_type(MPI_Datatype type, int count, MPI_Count particle_count, int step) {
    struct particle sent[2] = {{1, 1.5}, {2, 2.5}}, received[5] = {0}, *exposed;
    MPI_Count type_size, element_count;
    MPI_Status status;
    MPI_Type_size_c(type = commit_type(type), &type_size);
    CHECK(type_size * count == particle_count * PARTICLE_SIZE);
    MPI_Sendrecv(sent, 2, particle_type, next, 0, received + 2, count, type, previous, 0, WORLD, &status);
    MPI_Get_elements_c(&status, type, &element_count);
    CHECK(element_count == 4 && received[2].mass == 1.5 && received[2 + step].species == 2 && received[2 - step].species == 0);
    MPI_Status_set_elements_c(&status, type, 2 * particle_count - 1);
    MPI_Get_count_c(&status, MPI_BYTE, &element_count);
    CHECK(element_count == particle_count * PARTICLE_SIZE - (MPI_Count)sizeof(double));

    MPI_Win window;
    MPI_Win_allocate(sizeof received, sizeof *exposed, MPI_INFO_NULL, WORLD, &exposed, &window);
    memcpy(exposed, sent, sizeof sent), memset(received, 0, sizeof received);
    MPI_Win_fence(0, window);
    MPI_Get(received + 2, count, type, next, 0, 2, particle_type, window);
    if (step > 0) MPI_Put(sent, 2, particle_type, next, 2, count, type, window);
    MPI_Win_fence(0, window);
    CHECK(received[2].species == 1 && received[2 + step].mass == 2.5);
    CHECK(step < 0 || (exposed[2].species == 1 && exposed[2 + step].mass == 2.5));
    MPI_Win_free(&window), MPI_Type_free(&type);
}

static void test_huge_types(void) {
    MPI_Datatype type, plane, cube;
    MPI_Count volume = (MPI_Count)EDGE * EDGE * EDGE;
    int sizes[] = {2 * EDGE, 2 * EDGE, 2 * EDGE}, subsizes[] = {EDGE, EDGE, EDGE}, cyclic = MPI_DISTRIBUTE_CYCLIC;
    MPI_Type_create_subarray(3, sizes, subsizes, (int[]){0, 0, 0}, MPI_ORDER_C, particle_type, &type);
    check_huge_type(type, 3, 3 * volume, 1);
    MPI_Type_create_darray(8, 0, 3, sizes, (int[]){cyclic, cyclic, cyclic}, (int[]){1, 1, 1}, (int[]){2, 2, 2}, MPI_ORDER_C, particle_type, &type);
    check_huge_type(type, 1, volume, 2);
    MPI_Type_vector_c(volume, 1, -2, particle_type, &type);
    check_huge_type(type, 1, volume, -2);
    MPI_Type_create_resized(particle_type, 0, -(MPI_Aint)sizeof(struct particle), &type);
    check_huge_type(type, INT32_MAX, INT32_MAX, -1);
    MPI_Type_contiguous(EDGE * EDGE, particle_type, &plane);
    MPI_Type_contiguous(EDGE, plane, &cube);
    check_huge_type(concatenate_types(cube, volume * sizeof(struct particle), particle_type), 2, 2 * volume + 2, 1);
    MPI_Type_free(&plane), MPI_Type_free(&cube);

    /* Each level refers to the previous one twice. */
    MPI_Type_contiguous(2, particle_type, &type);
    for (int level = 0; level < 38; level++) {
        MPI_Datatype child = type, alias;
        MPI_Type_dup(child, &alias);
        type = concatenate_types(child, (MPI_Aint)64 << level, alias);
        MPI_Type_free(&child), MPI_Type_free(&alias);
    }
    check_huge_type(type, 1, (MPI_Count)2 << 38, 1);
}

static void test_deep_nesting(void) {
    enum { DEPTH = 10000 };
    static char data[4 * DEPTH], received[DEPTH + 1];
    struct rlimit stack_limit;
    MPI_Datatype type;
    MPI_Status status;
    int element_count;
    CHECK(!getrlimit(RLIMIT_STACK, &stack_limit));
    CHECK(!setrlimit(RLIMIT_STACK, &(struct rlimit){512 << 10, stack_limit.rlim_max}));
    MPI_Type_dup(MPI_SIGNED_CHAR, &type);
    for (int level = 1; level < DEPTH; level++) {
        MPI_Datatype child = type;
        data[3 * level + level % 2] = level % 101;
        type = concatenate_types(child, 3 * level + level % 2, MPI_CHAR);
        MPI_Type_free(&child);
    }
    MPI_Sendrecv(data, 1, type = commit_type(type), next, 0, received, sizeof received, MPI_BYTE, previous, 0, WORLD, &status);
    for (int level = 0; level < DEPTH; level++) CHECK(received[level] == level % 101);
    MPI_Get_elements(&status, type, &element_count);
    CHECK(element_count == DEPTH);
    MPI_Type_free(&type);
    CHECK(!setrlimit(RLIMIT_STACK, &stack_limit));
}

/* Predefined operations include the gap inside each MPI_SHORT_INT, but no gap between two. */
static void test_reduction_of_pairs_with_gap(void) {
    struct { short value; int index; } pairs[3] = {{rank, rank}, {-7, -7}, {-rank, rank}};
    MPI_Datatype type;
    MPI_Type_vector(2, 1, -2, MPI_SHORT_INT, &type);
    MPI_Allreduce(MPI_IN_PLACE, pairs + 2, 1, type = commit_type(type), MPI_MAXLOC, WORLD);
    CHECK(pairs[0].value == size - 1 && pairs[0].index == size - 1 && pairs[1].index == -7 && pairs[2].index == 0);
    MPI_Type_free(&type);
}

static void test_overflow(void) {
    MPI_Datatype type, repeated;
    MPI_Count quarter = (MPI_Count)1 << 62, position = INT64_MAX;
    MPI_Status status = {0};
    char bytes[16] = {0};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    CHECK(MPI_Type_contiguous_c(quarter, MPI_SHORT, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_hvector_c(quarter, 1, 0, MPI_SHORT, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_vector_c(2, 1, quarter, MPI_INT, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_hvector_c(4, 1, -quarter, MPI_INT, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_hindexed_block(2, 1, (MPI_Aint[]){-quarter, quarter}, MPI_INT, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_resized(MPI_INT, quarter, quarter, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, INT64_MAX - 1}, (MPI_Datatype[]){MPI_INT, MPI_CHAR}, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_subarray_c(2, (MPI_Count[]){quarter, 4}, (MPI_Count[]){1, 1}, (MPI_Count[]){0, 0}, MPI_ORDER_C, MPI_CHAR, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_subarray_c(1, (MPI_Count[]){INT64_MIN}, (MPI_Count[]){1}, (MPI_Count[]){1}, MPI_ORDER_C, MPI_CHAR, &type) == MPI_ERR_ARG);
    CHECK(MPI_Type_create_darray_c(3, 2, 1, (MPI_Count[]){INT64_MAX}, (int[]){MPI_DISTRIBUTE_BLOCK}, (int[]){MPI_DISTRIBUTE_DFLT_DARG}, (int[]){3},
                                   MPI_ORDER_C, MPI_SHORT, &type) == MPI_ERR_COUNT);
    CHECK(MPI_Type_create_hvector_c(quarter, 1, 0, MPI_CHAR, &repeated) == MPI_SUCCESS);
    CHECK(MPI_Type_contiguous(2, repeated = commit_type(repeated), &type) == MPI_ERR_COUNT);
    CHECK(MPI_Send(bytes, 2, repeated, next, 0, WORLD) == MPI_ERR_COUNT);
    CHECK(MPI_Send_c(bytes, quarter, MPI_SHORT, next, 0, WORLD) == MPI_ERR_COUNT);
    CHECK(MPI_Send(NULL, 2, particle_type, next, 0, WORLD) == MPI_ERR_BUFFER);
    CHECK(MPI_Status_set_elements_c(&status, particle_type, quarter) == MPI_ERR_COUNT);
    CHECK(MPI_Pack_c(bytes, 1, MPI_INT, bytes + 8, 8, &position, WORLD) == MPI_ERR_TRUNCATE);
    CHECK(MPI_Pack_size_c(2, repeated, WORLD, &position) == MPI_SUCCESS && position == MPI_UNDEFINED);
    MPI_Type_free(&repeated);
}

static void test(void) {
    particle_type = commit_type(concatenate_types(MPI_SHORT, offsetof(struct particle, mass), MPI_DOUBLE));
    test_huge_types();
    test_deep_nesting();
    test_reduction_of_pairs_with_gap();
    test_overflow();
    MPI_Type_free(&particle_type);
}
