// The whole library is one translation unit, since starting the compiler is much of its cost.
#include "attention.h"
#include "matmul.h"
#include "rows.h"
