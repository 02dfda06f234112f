/* A heated room, as the least of FMI 2 or 3 that Covey calls. room.py makes an FMU of it. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

enum { TEMPERATURE, POWER, OUTSIDE, ENERGY, CRASHES, COUNT };
typedef struct { double x[COUNT]; } Room;

static void *made(void) {
    Room *room = calloc(1, sizeof *room);
    room->x[TEMPERATURE] = 288;
    room->x[OUTSIDE] = 278;
    return room;
}

static int stepped(Room *room, double seconds) {
    double *x = room->x;
    /* With `crashes`, so large a share of the steps ends the process, as in a fragile model. */
    unsigned luck;
    if (x[CRASHES] > 0 && !getentropy(&luck, sizeof luck) && luck < x[CRASHES] * 0x1p32) abort();
    x[TEMPERATURE] += seconds * (x[POWER] - 100 * (x[TEMPERATURE] - x[OUTSIDE])) / 1e6;
    x[ENERGY] = seconds * x[POWER] / 3.6e6;
    return 0;
}

static int get(Room *room, const unsigned *which, size_t count, double *values) {
    while (count--) values[count] = room->x[which[count]];
    return 0;
}

static int set(Room *room, const unsigned *which, size_t count, const double *values) {
    while (count--) room->x[which[count]] = values[count];
    return 0;
}

static int copied(void *to, const void *from) { return !memcpy(to, from, sizeof(Room)); }
static int kept(void **state, const void *from) { return copied(*state = made(), from); }

#if VERSION == 2
void *fmi2Instantiate(void) { return made(); }
int fmi2SetupExperiment(void) { return 0; }
int fmi2DoStep(Room *room, double now, double seconds) { return stepped(room, seconds); }
int fmi2GetReal(Room *room, unsigned *which, size_t n, double *x) { return get(room, which, n, x); }
int fmi2SetReal(Room *room, unsigned *which, size_t n, double *x) { return set(room, which, n, x); }
#define NAME(two, three) fmi2##two
#else
void *fmi3InstantiateCoSimulation(void) { return made(); }
int fmi3DoStep(Room *room, double now, double seconds) { return stepped(room, seconds); }
int fmi3GetFloat64(Room *room, unsigned *which, size_t n, double *x) { return get(room, which, n, x); }
int fmi3SetFloat64(Room *room, unsigned *which, size_t n, double *x) { return set(room, which, n, x); }
#define NAME(two, three) fmi3##three
#endif

int NAME(EnterInitializationMode, EnterInitializationMode)(void) { return 0; }
int NAME(ExitInitializationMode, ExitInitializationMode)(void) { return 0; }
void NAME(FreeInstance, FreeInstance)(Room *room) { free(room); }
int NAME(GetFMUstate, GetFMUState)(Room *room, void **state) { return kept(state, room); }
int NAME(SetFMUstate, SetFMUState)(Room *room, void *state) { return copied(room, state); }
int NAME(FreeFMUstate, FreeFMUState)(Room *room, void **state) { return free(*state), 0; }
int NAME(SerializedFMUstateSize, SerializedFMUStateSize)(Room *room, void *state, size_t *size) {
    return *size = sizeof(Room), 0;
}
int NAME(SerializeFMUstate, SerializeFMUState)(Room *room, void *state, char *bytes) {
    return copied(bytes, state);
}
int NAME(DeSerializeFMUstate, DeserializeFMUState)(Room *room, char *bytes, size_t n, void **state) {
    return kept(state, bytes);
}
