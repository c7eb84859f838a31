# shellcheck shell=bash
example 1
example 2
[ "$(state_of vm.sock) $(state_of clone.sock)" = 'Paused Running' ]
