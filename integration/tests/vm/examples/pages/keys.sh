# shellcheck shell=bash
example 1 '1,3p'
[ "$(field locked)" = true ]
example 1 '4p'
[ "$(field locked)" = false ]
