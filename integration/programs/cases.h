/* A `main` for a program of named cases. With no argument it lists them. */
#define CASE(name) {#name, name}
#define RUN_CASES(...)                                                      \
    int main(int count, char **arguments) {                                 \
        static const struct {                                               \
            const char *name;                                               \
            void (*run)(void);                                              \
        } cases[] = {__VA_ARGS__};                                          \
        for (size_t nth = 0; nth < sizeof cases / sizeof cases[0]; nth++) { \
            if (count < 2) {                                                \
                puts(cases[nth].name);                                      \
            } else if (strcmp(arguments[1], cases[nth].name) == 0) {        \
                cases[nth].run();                                           \
                pass();                                                     \
            }                                                               \
        }                                                                   \
        return 0;                                                           \
    }

/* It needs no call but write, so it works under any filter. */
static inline void pass(void) { CHECK(write(STDOUT_FILENO, "passed\n", 7) == 7); }
