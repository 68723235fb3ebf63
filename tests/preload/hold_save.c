/* Holds a save once it has chosen its step and before it writes, for as long as the test keeps the FIFO
 * named by HOLD_SAVE_FIFO open. The place is the blocking lock on the save's temporary file. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int fd, int operation)
{
    const char *fifo = getenv("HOLD_SAVE_FIFO");
    int gate = fifo && operation == LOCK_EX ? open(fifo, O_RDONLY | O_CLOEXEC) : -1;
    if (gate >= 0) {
        for (char byte; read(gate, &byte, 1) > 0;) continue;
        close(gate);
    }
    return (int)syscall(SYS_flock, fd, operation);
}
