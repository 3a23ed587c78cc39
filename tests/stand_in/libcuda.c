/* What the stand-in cannot do from Python: be found as the driver, and switch between threads. */
#undef _FORTIFY_SOURCE /* It forbids jumps between stacks. */
#include <setjmp.h>
#include <ucontext.h>

void *(*find_function)(const char *);

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = find_function(name);
    if (status) *status = !*found;
    return 0;
}

enum { THREADS = 256, STACK_BYTES = 1 << 16 };
static jmp_buf scheduler, threads[THREADS];
static char stacks[THREADS][STACK_BYTES];
static void *waits_at[THREADS]; /* A barrier, or null for a thread that has finished. */
static int thread, block, grid, has_threads;
static void (*kernel)(void **), **arguments;

int thread_index(void) { return thread; }
int block_index(void) { return block; }
int block_size(void) { return THREADS; }
int grid_size(void) { return grid; }

static void give_way(void *place) {
    waits_at[thread] = place;
    if (!_setjmp(threads[thread])) _longjmp(scheduler, 1);
}

void barrier(void) { give_way(__builtin_return_address(0)); }

static void serve(void) {
    for (;;) {
        give_way(0);
        kernel(arguments);
    }
}

/* Each thread runs to its next barrier in turn. Returns 1 if they do not all reach the same one. */
int run_grid(void (*function)(void **), void **values, int blocks, int backwards) {
    kernel = function, arguments = values, grid = blocks;
    for (thread = 0; thread < THREADS && !has_threads; thread++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = (stack_t){stacks[thread], 0, STACK_BYTES};
        makecontext(&context, serve, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    has_threads = 1;
    for (int b = 0; b < blocks; b++) {
        block = backwards ? blocks - 1 - b : b;
        do {
            for (int t = 0; t < THREADS; t++) {
                thread = backwards ? THREADS - 1 - t : t;
                if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
            }
            for (int t = 1; t < THREADS; t++)
                if (waits_at[t] != waits_at[0]) return has_threads = 0, 1;
        } while (waits_at[0]);
    }
    return 0;
}

float fadd_rn(float a, float b) { return a + b; }
float fsub_rn(float a, float b) { return a - b; }
float fmul_rn(float a, float b) { return a * b; }
double dadd_rn(double a, double b) { return a + b; }
double dsub_rn(double a, double b) { return a - b; }
double dmul_rn(double a, double b) { return a * b; }
