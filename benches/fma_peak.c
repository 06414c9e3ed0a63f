/* Prints the GFLOP/s of one core on twelve independent chains of multiply-adds. */
#include <stdio.h>
#include <time.h>

#include "simd.h"

enum { CHAINS = 12, TURNS = 4000000, ROUNDS = 20 };

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

int main(void) {
    volatile float seed = 0.5f, sink = 0;
    double best = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        vec sums[CHAINS], a = splat(seed), b = splat(seed);
        for (int i = 0; i < CHAINS; i++) sums[i] = splat(seed + i);
        double start = now();
        for (int turn = 0; turn < TURNS; turn++)
            for (int i = 0; i < CHAINS; i++) sums[i] = fmadd(sums[i], a, b);
        for (int i = 0; i < CHAINS; i++) sink += sums[i][0];
        double seconds = now() - start;
        if (seconds < best) best = seconds;
    }
    printf("%f\n", 2.0 * LANES * CHAINS * TURNS / best / 1e9);
    return 0;
}
