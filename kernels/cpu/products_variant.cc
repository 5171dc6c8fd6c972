#include "nearest.h"
#include "products.h"
#include "variant.h"

namespace ffbjax {
FFBJAX_OFFER(Score, score);
FFBJAX_OFFER(Combine, combine);
FFBJAX_OFFER(Nearest, nearest);
}  // namespace ffbjax
