// The fake device, for ctypes.
#include "fake_device.h"

namespace {
fake::Device& device(MkDevice* table) { return *static_cast<fake::Device*>(table->context); }
}  // namespace

extern "C" {
MkDevice* open_fake(unsigned seed, int failing_step, int sliding) {
  return &(new fake::Device(seed, failing_step, sliding))->table;
}
void close_fake(MkDevice* table) { delete &device(table); }
int idle(MkDevice* table) { return device(table).idle(); }
int first_row_kept(MkDevice* table) { return device(table).kept[0]; }
int steps_run(MkDevice* table) { return device(table).steps_run; }
int columns_run(MkDevice* table) { return device(table).columns_run; }
int steps_queued_ahead(MkDevice* table) { return device(table).steps_queued_ahead; }
}
