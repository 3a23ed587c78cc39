/* What the stand-in cannot do from Python: be found as the driver, and switch between threads. */
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

void *(*find_function)(const char *);

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = find_function(name);
    if (status) *status = !*found;
    return 0;
}

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 16, DONE = -1 };
static ucontext_t scheduler, contexts[MAX_THREADS];
static char stacks[MAX_THREADS][STACK_BYTES];
static long waits_at[MAX_THREADS];
static int thread, block;
static void (*kernel)(void **), **arguments;

int thread_index(void) { return thread; }
int block_index(void) { return block; }

void barrier(void) {
    waits_at[thread] = (long)__builtin_return_address(0);
    swapcontext(&contexts[thread], &scheduler);
}

static void start(void) {
    kernel(arguments);
    waits_at[thread] = DONE;
}

/* Each thread runs to its next barrier in turn. Returns 1 if they do not all reach the same one. */
int run_grid(void (*function)(void **), void **values, int blocks, int threads, int has_barriers,
             int backwards) {
    kernel = function, arguments = values;
    for (int b = 0; b < blocks; b++) {
        block = backwards ? blocks - 1 - b : b;
        for (int round = 0; round == 0 || waits_at[0] != DONE; round++) {
            for (int t = 0; t < threads; t++) {
                thread = backwards ? threads - 1 - t : t;
                if (!has_barriers) {
                    start();
                    continue;
                }
                if (round == 0) {
                    getcontext(&contexts[thread]);
                    contexts[thread].uc_stack = (stack_t){stacks[thread], 0, STACK_BYTES};
                    contexts[thread].uc_link = &scheduler;
                    makecontext(&contexts[thread], start, 0);
                }
                swapcontext(&scheduler, &contexts[thread]);
            }
            for (int t = 1; t < threads; t++)
                if (waits_at[t] != waits_at[0]) return 1;
        }
    }
    return 0;
}

float fadd_rn(float a, float b) { return a + b; }
float fmul_rn(float a, float b) { return a * b; }
double dadd_rn(double a, double b) { return a + b; }
double dmul_rn(double a, double b) { return a * b; }
