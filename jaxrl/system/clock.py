"""When jaxrl was imported. The package imports this first, since all else is imported only once it is used."""

import time

IMPORTED_AT = time.time()
