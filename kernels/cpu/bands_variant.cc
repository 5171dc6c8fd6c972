#include "bands.h"
#include "variant.h"

namespace ffbjax {
FFBJAX_OFFER(BandsForward, bands_forward);
FFBJAX_OFFER(BandsBackward, bands_backward);
}  // namespace ffbjax
