-- Posts a template again and again. In each copy of the event, @N@ is new and @JOB@ is one of 1,000.
local head, event, tail, size, n

function init(args)
  local file = io.open(args[1])
  head, event, tail = file:read("*l"), file:read("*l"), file:read("*l")
  size, n = tonumber(args[2]), tonumber(args[3])
  if args[4] ~= "0" then
    delay = function() return tonumber(args[4]) end
  end
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
end

function request()
  local events = {}
  for i = 1, size do
    n = n + 1
    events[i] = event:gsub("@N@", n):gsub("@JOB@", n % 1000)
  end
  return wrk.format(nil, nil, nil, head .. table.concat(events, ",") .. tail)
end
