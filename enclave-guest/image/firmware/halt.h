// The one way in which this firmware fails.
#pragma once

#include <Library/BaseLib.h>
#include <Library/CpuLib.h>
#include <Library/SerialPortLib.h>

// Local APIC IDs have eight bits, and the last means all processors.
#define MAX_PROCESSORS 255

static inline void say(const char *text)
{
    SerialPortWrite((UINT8 *)text, AsciiStrLen(text));
}

// `secmpi vm` looks for these words on the console.
static inline void require(BOOLEAN holds, const char *otherwise)
{
    if (holds)
        return;
    say("secmpi-firmware: halted: ");
    say(otherwise);
    say("\r\n");
    DisableInterrupts();
    for (;;)
        CpuSleep();
}
