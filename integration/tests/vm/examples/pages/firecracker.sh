# shellcheck shell=bash
example 1
[ "$(state_of vm.sock) $(field pages)" = 'Running 4096' ]
