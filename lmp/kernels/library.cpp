// The whole library is one translation unit, since starting the compiler is much of its cost.
#include "block.h"
#include "frozen.h"
#include "orthogonal.h"
#include "sampled.h"
