/* A library for dlopen, with both kinds of writable data. */
char plugin_data[300 * 4096] = {5};
char plugin_zeros[300 * 4096];
