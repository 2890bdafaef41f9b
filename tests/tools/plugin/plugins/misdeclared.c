/* Declares itself wrongly, in the way that the environment variable FLAW names. */
#include <radiance/plugin.h>
#include <stdlib.h>

static int launch(const radiance_call* call) { return radiance_stop(call, 17, "odd status"); }

static int has_flaw(const char* name) { return getenv("FLAW") != NULL && strcmp(getenv("FLAW"), name) == 0; }

const radiance_plugin* radiance_plugin_entry(void) {
  static radiance_kernel kernels[2] = {{.name = "first", .op = "l2norm", .backend = "host", .launch = launch},
                                       {.name = "second", .op = "l2norm", .backend = "host", .launch = launch}};
  static radiance_plugin plugin = {RADIANCE_PLUGIN_ABI, kernels, 2, NULL};
  if (has_flaw("newer")) plugin.abi = RADIANCE_PLUGIN_ABI + 1;
  if (has_flaw("error")) plugin.error = "no licence file";
  if (has_flaw("empty")) plugin.kernel_count = 0;
  if (has_flaw("op")) kernels[1].op = "l3norm";
  if (has_flaw("stateful")) kernels[1].op = "causal_conv1d_update";
  if (has_flaw("name")) kernels[1].name = "two words";
  if (has_flaw("twice")) kernels[1].name = "first";
  if (has_flaw("backend")) kernels[1].backend = NULL;
  if (has_flaw("mixed")) kernels[1].backend = "hip";
  if (has_flaw("launch")) kernels[1].launch = NULL;
  if (has_flaw("serves")) kernels[1].serves = "dtype=f7";
  if (has_flaw("recipe")) kernels[1].recipe = "guesswork";
  if (has_flaw("laws")) kernels[1].laws = "gravity";
  return has_flaw("null") ? NULL : &plugin;
}
