/* At each tick of the process's CPU time, Linux interrupts the thread that is using it.
   The handler counts whether that thread holds the GIL. Python's own handlers run too late to tell. */

#include <signal.h>
#include <stddef.h>

int PyGILState_Check(void);

_Atomic long ticks[2]; /* without the GIL, and with it */

static void count(int signal) { ticks[PyGILState_Check()]++; }

int install(void) {
    struct sigaction action = {.sa_handler = count, .sa_flags = SA_RESTART};
    return sigaction(SIGPROF, &action, NULL);
}
